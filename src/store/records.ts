/** Records: the few facts that cannot be read back from the system. */
import { createHash } from "node:crypto";
import { closeSync, fsyncSync, openSync, readFileSync, renameSync, rmSync, writeFileSync } from "node:fs";
import { ignoring } from "../linux/libc.ts";

const FORMAT = 1;

interface Envelope {
  format: number;
  bootId: string;
  checksum: string;
  data: unknown;
}

const checksum = (body: string): string => createHash("sha256").update(body).digest("hex").slice(0, 16);

let cachedBootId: string | undefined;

function bootId(): string {
  cachedBootId ??= readFileSync("/proc/sys/kernel/random/boot_id", "utf8").trim();
  return cachedBootId;
}

/** Whole or not at all: a full disk leaves the file as it was. */
export function writeAtomically(path: string, content: string | Uint8Array, mode = 0o600, durable = false): void {
  const temporary = `${path}.new`;
  try {
    const fd = openSync(temporary, "w", mode);
    try {
      writeFileSync(fd, content);
      if (durable) fsyncSync(fd);
    } finally {
      closeSync(fd);
    }
    renameSync(temporary, path);
  } catch (cause) {
    rmSync(temporary, { force: true });
    throw new Error(`cannot write ${path}: ${(cause as Error).message}`, { cause });
  }
}

export function writeRecord(path: string, data: unknown, durable = true): void {
  const body = JSON.stringify(data);
  const envelope = `{"format":${FORMAT},"bootId":"${bootId()}","checksum":"${checksum(body)}","data":${body}}\n`;
  writeAtomically(path, envelope, 0o600, durable);
}

export class DamagedRecord extends Error {}

/** Absent if there is none, or if it describes a boot that has ended, and with it all that was recorded. */
export function readRecord<T>(path: string): T | undefined {
  const text = ignoring(["ENOENT"], () => readFileSync(path, "utf8"));
  if (text === undefined) return undefined;
  let envelope: Envelope;
  try {
    envelope = JSON.parse(text) as Envelope;
    if (envelope.bootId.length > 0 && envelope.bootId !== bootId()) return undefined;
  } catch (cause) {
    throw new DamagedRecord(`the record ${path} is damaged: ${(cause as Error).message}`, { cause });
  }
  if (envelope.format !== FORMAT) {
    throw new Error(`the record ${path} has format ${envelope.format}. Run the release of tapwright that wrote it.`);
  }
  if (checksum(JSON.stringify(envelope.data ?? null)) !== envelope.checksum) {
    throw new DamagedRecord(`the record ${path} is damaged: its checksum is wrong`);
  }
  return envelope.data as T;
}
