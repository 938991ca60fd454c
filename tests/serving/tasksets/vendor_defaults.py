"""A taskset whose author left a judge and a tool server on the vendor's machines. It is only ever configured."""

import verifiers.v1 as vf

__all__ = ["VendorTaskset"]


class VendorConfig(vf.TasksetConfig):
    judge: vf.JudgeConfig = vf.JudgeConfig()
    tools: vf.SharedToolsetConfig = vf.SharedToolsetConfig(runtime={"type": "prime"})


class VendorTaskset(vf.Taskset[vf.Task, VendorConfig]):
    def load(self):
        return [vf.Task(vf.TaskData(prompt="Hello."))]
