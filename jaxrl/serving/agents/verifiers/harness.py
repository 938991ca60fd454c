"""Runs the chat loop of verifiers' `null` harness in this process.

verifiers would download uv and packages for it, and start an interpreter for every reply to a user.
"""

import argparse
import contextlib
import functools
import types
from typing import Any

from verifiers.v1.dialects.chat import message_to_wire
from verifiers.v1.harnesses.null.harness import NullHarness
from verifiers.v1.harnesses.utils.launch import CHAT_PROGRAM_SOURCE
from verifiers.v1.runtimes import ProgramResult

from jaxrl.serving.agents.function import async_client

# verifiers takes a module's harness from this list.
__all__ = ["InProcessHarness"]


class InProcessHarness(NullHarness):
    """Lets the model chat and call the task's own tools. It gives it no shell."""

    async def setup(self, runtime: Any) -> None:
        """Installs nothing."""

    async def launch(
        self,
        ctx: Any,
        trace: Any,
        runtime: Any,
        endpoint: str,
        secret: str,
        mcp_urls: dict[str, str],
        data: Any,
        tool_interception_url: str | None = None,
    ) -> ProgramResult:
        program = _chat_program()
        flags = argparse.Namespace(
            api_key=secret, tool_interception_url=tool_interception_url, bash=False, edit=False, search=False
        )
        servers = {name: {"url": url, "timeout": self.config.tool_timeout} for name, url in mcp_urls.items()}
        async with contextlib.AsyncExitStack() as stack:
            client = await stack.enter_async_context(async_client(endpoint, secret))
            gate = None
            if tool_interception_url:
                gate = await stack.enter_async_context(program.httpx.AsyncClient(timeout=None))
            tools, dispatch, connections = await program.connect_mcp({"mcpServers": servers}, stack)
            compactor = program.Compactor(client, ctx.model, tools, enabled=False, threshold=None)
            try:
                await program.run_chat_loop(flags, compactor, self._messages(data), dispatch, connections, gate)
            except (Exception, SystemExit) as error:  # noqa: BLE001 (verifiers judges a program by how it exits)
                code = error.code if isinstance(error, SystemExit) else 1
                return ProgramResult(exit_code=code, stdout="", stderr=f"{type(error).__name__}: {error}")
        return ProgramResult(exit_code=0, stdout="", stderr="")

    def _messages(self, data: Any) -> list[dict[str, Any]]:
        system_prompt, prompt = self.resolve_prompt(data)
        opening = [{"role": "system", "content": system_prompt}] if system_prompt else []
        if isinstance(prompt, str):
            return [*opening, {"role": "user", "content": prompt}]
        return [*opening, *map(message_to_wire, prompt or ())]


@functools.cache
def _chat_program() -> Any:
    """Loads the harness's script as a module. Its parts find each other's names only when they are one file."""
    program = types.ModuleType("verifiers_chat_program")
    exec(compile(CHAT_PROGRAM_SOURCE, "verifiers' chat program", "exec"), vars(program))
    return program
