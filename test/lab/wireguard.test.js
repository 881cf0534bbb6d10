/** The kernel's side is in test/guest, since not every machine's kernel has WireGuard. */
import { namespaces } from "../rig/fixtures.js";
import { describeWithVpp } from "../rig/requirements.js";
import { wireguardSuite } from "../suites/wireguard.js";

describeWithVpp("between two VPP nodes", () => wireguardSuite(namespaces, ["vpp", "vpp"]));
