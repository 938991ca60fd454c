"""Lists the topics in the system message, so that the model tries each of them from the first step."""

BARE = {"role": "system", "content": "Name the topic."}
LISTED = {"role": "system", "content": "Name the topic: banking, travel, food or cars."}


def list_topics(row: dict) -> dict:
    """Leaves the rows of another task as they are."""
    match row.get("prompt"):
        case [system, *turns] if system == BARE:
            return {"prompt": [LISTED, *turns]}
        case _:
            return {}
