/** Reads the DNS answers in the IP packets that a dataplane holds. */

import { decode } from "dns-packet";
import { parseAddress } from "../../model/address.ts";
import type { Flow } from "../../model/flow.ts";
import { flowText } from "../../model/flow.ts";
import { PROTOCOLS } from "../../model/policy.ts";
import { pieceIn, Reassembly } from "./fragments.ts";

/** The addresses that one answer gives for the name that was asked. */
export interface NameAnswer {
  readonly name: string;
  readonly addresses: readonly string[];
  /** The least TTL on the way to them. */
  readonly seconds: number;
}

const MAX_ALIASES = 16;
const UDP_HEADER = 8;
const [FIN, SYN, RST] = [1, 2, 4];
/** The oldest of a pod's connections is forgotten beyond this number. */
const MAX_STREAMS = 64;

/** Only the records that the question leads to count, by any CNAMEs. */
export function answerIn(message: Buffer): NameAnswer | undefined {
  try {
    const { type, questions = [], answers = [] } = decode(message);
    const name = questions[0]?.name.toLowerCase();
    if (type !== "response" || name === undefined) return undefined;
    let [owner, seconds] = [name, Number.POSITIVE_INFINITY];
    for (let aliases = 0; aliases <= MAX_ALIASES; aliases++) {
      const records = answers.flatMap((each) =>
        (each.type === "A" || each.type === "AAAA" || each.type === "CNAME") && each.name.toLowerCase() === owner
          ? each
          : [],
      );
      const alias = records.find((each) => each.type === "CNAME");
      seconds = Math.min(seconds, ...records.map(({ ttl = 0 }) => ttl));
      if (!alias) return { name, seconds, addresses: records.flatMap(({ data }) => parseAddress(data) ?? []) };
      owner = alias.data.toLowerCase();
    }
  } catch {
    // The pod may make of it what it can. Nothing is opened for it.
  }
  return undefined;
}

interface Stream {
  /** The sequence number that comes next, and the bytes of a message that is not yet whole. */
  next: number;
  rest: Buffer;
}

/** Finds the messages in the packets for one pod, in their order. */
export class MessageReader {
  readonly #streams = new Map<string, Stream>();
  readonly #reassembly = new Reassembly();

  /** Returns the messages that this packet completes. */
  read(packet: Buffer, flow: Flow): Buffer[] {
    const piece = pieceIn(packet);
    if (piece) {
      const datagram = this.#reassembly.add(piece);
      return datagram ? [datagram.subarray(UDP_HEADER)] : [];
    }
    const transport = packet.subarray(packet.readUInt8() >> 4 === 4 ? (packet.readUInt8() & 15) * 4 : 40);
    if (flow.protocol === PROTOCOLS.udp) return [transport.subarray(UDP_HEADER)];
    return flow.protocol === PROTOCOLS.tcp ? this.#follow(transport, flowText(flow)) : [];
  }

  /** A stream that was not seen from its start, or that has a gap, teaches nothing: a record's data could pose as a message. */
  #follow(segment: Buffer, key: string): Buffer[] {
    const [sequence, flags] = [segment.readUInt32BE(4), segment.readUInt8(13)];
    if (flags & SYN) this.#streams.set(key, { next: (sequence + 1) >>> 0, rest: Buffer.alloc(0) });
    for (const oldest of this.#streams.keys()) if (this.#streams.size > MAX_STREAMS) this.#streams.delete(oldest);
    const stream = this.#streams.get(key);
    if (!stream || flags & SYN) return [];
    const seen = (stream.next - sequence) | 0;
    if (seen < 0 || flags & (FIN | RST)) this.#streams.delete(key);
    if (seen < 0) return [];
    const fresh = segment.subarray((segment.readUInt8(12) >> 4) * 4 + seen);
    const messages: Buffer[] = [];
    let rest = Buffer.concat([stream.rest, fresh]);
    for (let end = 0; rest.length >= 2 && rest.length >= (end = 2 + rest.readUInt16BE()); rest = rest.subarray(end))
      messages.push(rest.subarray(2, end));
    Object.assign(stream, { rest, next: (stream.next + fresh.length) >>> 0 });
    return messages;
  }
}
