"""An agent for reasoning-gym's chain_sum. It knows nothing of jaxrl: any OpenAI-style server will do."""

import re

import reasoning_gym

score_answer = reasoning_gym.get_score_answer_fn("chain_sum")


async def solve(client, model, prompt, answer):
    messages = [{"role": "user", "content": prompt}]
    completion = await client.chat.completions.create(model=model, messages=messages, max_tokens=10)
    choice = completion.choices[0]
    numbers = re.findall(r"-?\d+(?:[.,]\d+)*", choice.message.content)
    # A reply that was cut off may end in the middle of a number, or in one that is not its answer.
    has_answer = choice.finish_reason == "stop" and bool(numbers)
    # The scorer gives 17 half a point where the answer is 7. Only a whole one counts here.
    is_right = has_answer and score_answer(numbers[-1], {"answer": answer}) == 1
    return {"reward": is_right, "answered": has_answer}
