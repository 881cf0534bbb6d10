import { namespaces } from "../rig/fixtures.js";
import { CHAOS_SEEDS } from "../rig/random.js";
import { describeWithVpp } from "../rig/requirements.js";
import { hostileSuite } from "../suites/hostile.js";

const count = Number(process.env.TAPWRIGHT_CHAOS_PACKETS ?? 60_000);

describeWithVpp("hostile packets at a VPP node", () => hostileSuite(namespaces, { seeds: CHAOS_SEEDS, count }));
