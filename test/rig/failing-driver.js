/**
 * Preloaded into an agent. af_xdp's attach makes another driver's calls instead, for a device that does not exist, or
 * with DRIVER=silent one that VPP does not answer in time. `auto` is made to try it first.
 */
import { driverNamed } from "../../dist/src/uplink/drivers/index.js";

const { DRIVER } = process.env;
const pci = { address: "ffff:ff:1f.7", id: "8086:1889", path: "" };
const sysfs = { list: () => ["uverbs999"] };

async function callInVain({ api }) {
  process.kill((await api.control_ping({})).vpe_pid, "SIGSTOP");
  await api.show_version({}, { timeoutMs: 300 });
}

driverNamed.af_xdp.reservation = undefined;
driverNamed.af_xdp.attach = (vpp, site) =>
  DRIVER === "silent" ? callInVain(vpp) : driverNamed[DRIVER].attach(vpp, { ...site, pci, sysfs });
