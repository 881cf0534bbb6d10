import { z } from "zod";
import type { ChainedPlugin } from "../model/settings.ts";
import { text } from "./fields.ts";

const plugins = z.array(z.looseObject({ type: z.string().regex(/^[\w.-]+$/) })).max(16);

/** This is JSON in a text, because a plugin tells 1 from "1" and the rest of the file does not. */
export const chainedPlugins: z.ZodType<ChainedPlugin[], string> = text.max(65536).transform((written, context) => {
  try {
    return plugins.parse(JSON.parse(written));
  } catch (error) {
    const cause = error instanceof SyntaxError ? ` ${error.message}` : "";
    const message = `expected a JSON list of at most 16 plugins, each with a "type".${cause}`;
    context.addIssue({ code: "custom", message });
    return z.NEVER;
  }
});
