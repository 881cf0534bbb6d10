/** Prints the config's JSON Schema. */
import { z } from "zod";
import { configSchema } from "../dist/src/config/schema.js";

/** `node` may come from the environment. The other keys that have defaults are not listed as required. */
const schema = z.toJSONSchema(configSchema, { io: "input" });
console.log(JSON.stringify({ title: "tapwright's config", ...schema, required: ["uplinks"] }, null, 2));
