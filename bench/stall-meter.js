/** Preloaded into an agent, this notes the longest stall of its event loop, from when it listens until SIGUSR2. */
import { writeFileSync } from "node:fs";
import { Server } from "node:http";
import { monitorEventLoopDelay } from "node:perf_hooks";

const delays = monitorEventLoopDelay({ resolution: 5 });

// Until the agent listens, it is loading its code and its config, and nothing can be waiting for it.
// oxlint-disable-next-line typescript/unbound-method
const { listen } = Server.prototype;
Server.prototype.listen = function (...args) {
  delays.enable();
  return listen.apply(this, args);
};

process.on("SIGUSR2", () => {
  delays.disable();
  writeFileSync(`/run/lab/stall-${process.pid}`, String(delays.max / 1e6));
});
