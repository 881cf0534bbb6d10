/** The messages that a client needs before it has a message table. `get_api_json` does not describe them. */
import { array, message, rpc, string, struct } from "./schema.ts";

export const HELLO_ID = 15;
export const HELLO_REPLY_ID = 16;

export const hello = message("sockclnt_create", "455fb9c4", [
  ["context", "u32"],
  ["name", string(64)],
]);

export interface HelloReply {
  response: number;
  index: number;
  message_table: { index: number; name: string }[];
}

const tableEntry = struct([
  ["index", "u16"],
  ["name", string(64)],
]);

export const helloReply = message<HelloReply>("sockclnt_create_reply", "35166268", [
  ["client_index", "u32"],
  ["context", "u32"],
  ["response", "i32"],
  ["index", "u32"],
  ["count", "u16"],
  ["message_table", array(tableEntry, "count")],
]);

const request = [
  ["client_index", "u32"],
  ["context", "u32"],
] as const;

const reply = [
  ["context", "u32"],
  ["retval", "i32"],
] as const;

export const core = {
  control_ping: rpc(
    message<object>("control_ping", "51077d14", request),
    message<{ retval: number; vpe_pid: number }>("control_ping_reply", "f6b0b8ca", [
      ...reply,
      ["client_index", "u32"],
      ["vpe_pid", "u32"],
    ]),
  ),
  get_api_json: rpc(
    message<object>("get_api_json", "51077d14", request),
    message<{ retval: number; json: string }>("get_api_json_reply", "ea715b59", [...reply, ["json", string(0)]]),
  ),
} as const;
