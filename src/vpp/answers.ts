/** The plugin sends held DNS answers on a Unix socket, and takes them back by its API. */
import { once } from "node:events";
import { rmSync } from "node:fs";
import { createServer, type Socket } from "node:net";
import type { AnswerGate, TakeAnswer } from "../flow/answers.ts";
import { statedLength } from "../model/packet.ts";
import { Vpp } from "./session.ts";

/** Hands over each whole packet at the start of `bytes`, and returns what is left. */
function takePackets(bytes: Buffer, take: TakeAnswer): Buffer {
  let rest = bytes;
  for (let length = statedLength(rest); length && length <= rest.length; length = statedLength(rest)) {
    take(rest.subarray(0, length));
    rest = rest.subarray(length);
  }
  return rest;
}

export async function holdAnswers({ api }: Vpp, path: string, take: TakeAnswer): Promise<AnswerGate> {
  const sockets: Socket[] = [];
  const server = createServer((socket) => {
    let rest: Buffer = Buffer.alloc(0);
    sockets.push(socket.unref().on("error", () => {}));
    socket.on("data", (chunk: Buffer) => {
      rest = takePackets(rest.length > 0 ? Buffer.concat([rest, chunk]) : chunk, take);
    });
  });
  const close = (): void => {
    server.close();
    for (const socket of sockets) socket.destroy();
  };
  rmSync(path, { force: true });
  try {
    await once(server.listen(path).unref(), "listening");
    await api.tapwright_answers_hold({ path });
  } catch (error) {
    close();
    throw error;
  }
  // A VPP that does not answer is the supervisor's concern.
  const release = (packet?: Buffer): void => void api.tapwright_answer_release({ packet }).catch(() => {});
  const missed = async (): Promise<Buffer[]> => {
    const packets: Buffer[] = [];
    takePackets(Buffer.from((await api.tapwright_missed_answers_take()).packets), (packet) => packets.push(packet));
    return packets;
  };
  return { release, renew: () => release(), missed, close };
}
