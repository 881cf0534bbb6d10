/** The requests that an agent answers on its control socket. */

import { ask } from "../linux/process/unix-socket.ts";
import type { Recording } from "../model/flow.ts";
import type { FlowFilter, FlowRecord } from "../model/flow-history.ts";
import { ownVersion, RunPaths } from "../model/paths.ts";
import type { Knowledge } from "./knowledge.ts";
import type { NodeStatus } from "./status.ts";
/** Without a port, the drops are watched. `after` is the `cursor` of the last answer. */
export interface WatchRequest {
  readonly port?: string | undefined;
  readonly after?: number | undefined;
}

export interface WatchAnswer<Item> extends Recording<Item> {
  readonly cursor?: number;
  /** This says why nothing is being recorded for the request just now. */
  readonly paused?: string;
}

export interface FlowsRequest {
  readonly filter: FlowFilter;
  /** Only so many of the latest are wanted. */
  readonly last: number;
  readonly after?: number | undefined;
}

export interface FlowsAnswer {
  readonly flows: readonly FlowRecord[];
  readonly cursor: number;
  /** The flows that the node has left out of its history, because they came too fast. */
  readonly skipped: number;
}

/** A manager or a rescue kit of an older release sends "ping", "stop" and "manager-stopping", so those keep their names. */
export interface Requests {
  ping(): object;
  status(): NodeStatus;
  log(): { lines: readonly string[] };
  /** The answer is empty until the API server has told all. */
  knowledge(): { knowledge?: Knowledge | undefined };
  watch(request: WatchRequest): WatchAnswer<object>;
  flows(request: FlowsRequest): FlowsAnswer;
  /** Brings the record of the cluster up to date. */
  save(): object;
  resync(): { ok: boolean; problems: readonly string[] };
  stop(): object;
  /** Moves the node off the VPP of a manager that is stopping. */
  "manager-stopping"(): object;
}

export type RequestName = keyof Requests;
export type Answer<Name extends RequestName> = ReturnType<Requests[Name]>;
export type Handlers = {
  readonly [Name in RequestName]: (...request: Parameters<Requests[Name]>) => Answer<Name> | Promise<Answer<Name>>;
};

/** Gives `undefined` if no agent runs. On the socket a request is its name, and then its details as JSON. */
export async function askAgent<Name extends RequestName>(
  { control }: Pick<RunPaths, "control">,
  name: Name,
  { details, timeoutMs }: { details?: Parameters<Requests[Name]>[0]; timeoutMs?: number } = {},
): Promise<Answer<Name> | undefined> {
  const text = await ask(control, details ? `${name} ${JSON.stringify(details)}` : name, timeoutMs);
  const answer = text && (JSON.parse(text) as Answer<Name> | { refusal: string });
  if (answer && "refusal" in answer) throw new Error(`the agent refuses "${name}": ${answer.refusal}`);
  return answer || undefined;
}

/** Returns the agent's answer to the text of a request. */
export async function answerRequest(handlers: Handlers, text: string): Promise<string> {
  const [, name = "", details] = /^(\S*)\s*(.+)?$/s.exec(text) ?? [];
  try {
    if (!Object.hasOwn(handlers, name)) throw new Error(`release ${ownVersion()} does not know this request`);
    const handler = handlers[name as RequestName] as (details: unknown) => unknown;
    return JSON.stringify(await handler(JSON.parse(details ?? "{}")));
  } catch (error) {
    return JSON.stringify({ refusal: (error as Error).message });
  }
}

/** This is far above a full pass of the largest node. */
export const PASS_MS = 900_000;
