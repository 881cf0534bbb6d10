/** Settings for the nodes whose labels match. */
import { z } from "zod";
import { section, text } from "./fields.ts";
import { type Mapping, valueOf } from "./layers.ts";

/** The agent needs these before it can know its node's labels, or takes them from the API server. */
const FOR_ALL_NODES = ["node", "runDir", "logDir", "http", "kubernetes", "nodes", "services", "overrides"];
const LABEL = /^([a-z\d][a-z\d.-]{0,252}\/)?[a-zA-Z\d][\w.-]{0,62}$/;

export interface Override {
  readonly nodeSelector: Readonly<Record<string, string>>;
  readonly config: Mapping;
}

/** YAML reads a label without a value, as node roles are written, as null. */
const labelValue = text
  .max(63)
  .nullable()
  .transform((value) => value ?? "")
  .meta({ type: ["string", "integer", "boolean", "null"] });

export const override: z.ZodType<Override, unknown> = section({
  nodeSelector: z.record(z.string(), labelValue, "expected labels with values").superRefine((labels, context) => {
    for (const key of Object.keys(labels).filter((each) => !LABEL.test(each)))
      context.addIssue({ code: "custom", message: `"${key.slice(0, 100)}" is not the name of a label` });
  }),
  config: z.record(z.string(), z.unknown(), "expected keys with values").superRefine((config, context) => {
    for (const key of FOR_ALL_NODES.filter((each) => valueOf(config, each) !== undefined))
      context.addIssue({ code: "custom", message: `${key} cannot differ between nodes. Set it outside overrides.` });
  }),
});

export const selects = ({ nodeSelector }: Override, labels: Readonly<Record<string, string>>): boolean =>
  Object.entries(nodeSelector).every(([key, value]) => labels[key] === value);
