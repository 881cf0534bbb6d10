/**
 * Preloaded into an agent, this turns off its periodic resync, which would otherwise mend a wrong incremental pass
 * before a test's wait ran out. SIGUSR2 then asks for a single resync.
 */
import { ResyncTimer } from "../../dist/src/agent/resync-timer.js";

// oxlint-disable-next-line typescript/unbound-method
const { schedule } = ResyncTimer.prototype;
let runNow;

ResyncTimer.prototype.schedule = function () {
  // The pause grows with the number of resources, and this number leaves none.
  runNow = () => schedule.call(this, -3000);
};
process.on("SIGUSR2", () => runNow?.());
