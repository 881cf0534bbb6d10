/**
 * Preloaded into an agent, this turns off its periodic full pass, which would otherwise mend a wrong incremental one
 * before a test's wait ran out. SIGUSR2 then asks for a single full pass.
 */
import { Sweeps } from "../../dist/src/agent/resync-timer.js";

// oxlint-disable-next-line typescript/unbound-method
const { schedule } = Sweeps.prototype;
let runNow;

Sweeps.prototype.schedule = function () {
  runNow = () => schedule.call(this, 0);
};
process.on("SIGUSR2", () => runNow?.());
