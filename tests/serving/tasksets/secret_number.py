"""A taskset with a tool server, which alone knows the answer."""

import verifiers.v1 as vf

__all__ = ["SecretTaskset"]


class SecretToolset(vf.Toolset[vf.SharedToolsetConfig]):
    TOOL_PREFIX = "safe"

    @vf.tool
    def look(self, drawer: int) -> str:
        """Says what is in a drawer."""
        return str(drawer * 7)


class SecretTask(vf.Task[vf.TaskData]):
    @vf.reward
    async def found(self, trace):
        return float(trace.last_reply == "42")


class SecretConfig(vf.TasksetConfig):
    tools: vf.SharedToolsetConfig = vf.SharedToolsetConfig()


class SecretTaskset(vf.Taskset[SecretTask, SecretConfig]):
    @classmethod
    def toolsets(cls, config):
        return [SecretToolset(config.tools)]

    def load(self):
        return [SecretTask(vf.TaskData(prompt="Look.", system_prompt="Be brief."), self.config.task)]


if __name__ == "__main__":
    SecretToolset.run()
