import { answer, type PodService } from "./protocol.ts";

/**
 * What the plugin sends: its CNI_* variables, each closed by a NUL, then an empty one, then the network config.
 * It gets back its exit status as a digit, then its output.
 */
export async function answerPlugin(request: Buffer, pods: PodService): Promise<string> {
  const text = request.toString("utf8");
  const end = text.indexOf("\0\0");
  const variables = text.slice(0, Math.max(end, 0)).split("\0");
  const environment = Object.fromEntries(
    variables.map((entry) => [entry.split("=", 1)[0] ?? "", entry.slice(entry.indexOf("=") + 1)]),
  );
  const { ok, output } = await answer(environment, text.slice(end + 2), pods);
  return `${ok ? 0 : 1}${output ? `${JSON.stringify(output)}\n` : ""}`;
}
