"""An endless taskset whose environment answers the first reply. The reward is the share of vowels in the second."""

import itertools

import verifiers.v1 as vf

__all__ = ["VowelEnv", "VowelTaskset"]


class VowelTask(vf.Task[vf.TaskData]):
    @vf.reward(weight=2)
    async def vowels(self, trace):
        if trace.last_reply == "crash":
            raise KeyError("the door")
        return sum(letter in "aeiou" for letter in trace.last_reply) / 2

    @vf.metric
    async def replies(self, trace):
        return trace.num_turns


class VowelTaskset(vf.Taskset[VowelTask, vf.TasksetConfig]):
    INFINITE = True

    def load(self):
        return (VowelTask(vf.TaskData(), self.config.task) for _ in itertools.count())


class VowelEnvConfig(vf.EnvConfig):
    player: vf.AgentConfig = vf.AgentConfig()


class VowelEnv(vf.Env[VowelEnvConfig]):
    async def run(self, task, agents):
        async with agents.player.interaction(task) as player:
            await player.turn("g o")
            await player.turn("a")
