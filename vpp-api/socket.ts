import { connect, type Socket } from "node:net";
import { availableParallelism } from "node:os";
import { Input } from "./decode.ts";
import { Output } from "./encode.ts";
import { VppConnectionError } from "./errors.ts";

const HEADER = 16;
const LENGTH_AT = 8;
const READ_SIZE = 256 * 1024;
/** VPP has no limit. Its largest answer, `get_api_json` with every plugin, is about a tenth of this. */
const MAX_FRAME = 128 * 1024 * 1024;
/** VPP starts on this much of a burst while the rest is being encoded. */
const EARLY_WRITE = 8 * 1024;
/**
 * VPP wakes a reader that keeps up for every message, at more cost than most messages have. So reading rests for a
 * millisecond after this many small reads in a row, and while this many calls keep VPP busy.
 */
const [MAX_CRUMBS, CRUMB, BACKLOG] = [64, 16 * 1024, 400];
/** After a lone call the event loop polls this long before it sleeps. Most answers come sooner, and waking takes longer. */
const AWAKE_MS = availableParallelism() > 1 ? 0.04 : 0;

export interface FrameSink {
  /** One message, from `input.at` to `input.end`. The bytes are reused after the call. */
  frame(input: Input): void;
  closed(reason: VppConnectionError): void;
  unanswered(): number;
}

/** VPP's framing over a Unix stream socket. Frames written in one tick leave together. */
export class FrameSocket {
  /** Append frames with `begin` and `finish`. */
  readonly out = new Output(64 * 1024);
  readonly #socket: Socket;
  readonly #sink: FrameSink;
  #input = new Input(Buffer.allocUnsafeSlow(READ_SIZE));
  #filled = 0;
  #flushQueued = false;
  #closed = false;
  #crumbs = 0;
  #awake: NodeJS.Immediate | undefined;
  #awakeUntil = 0;

  constructor(path: string, sink: FrameSink) {
    this.#sink = sink;
    const onread = { buffer: () => this.#input.bytes.subarray(this.#filled), callback: this.#received };
    this.#socket = connect({ path, onread });
    this.#socket.on("error", (cause) => this.close(new VppConnectionError(`${path}: ${cause.message}`, { cause })));
    this.#socket.on("close", () => this.close(new VppConnectionError(`${path}: VPP closed the connection`)));
  }

  /** Starts a frame and returns the offset of its message. */
  begin(id: number): number {
    const at = this.out.claim(HEADER + 2) + HEADER;
    this.out.view.setUint16(at, id);
    return at;
  }

  finish(at: number): void {
    this.out.view.setUint32(at - HEADER + LENGTH_AT, this.out.end - at);
    if (this.out.end >= EARLY_WRITE) this.#write();
    if (this.#flushQueued) return;
    this.#flushQueued = true;
    process.nextTick(this.#flush);
  }

  abandon(at: number): void {
    this.out.truncate(at - HEADER);
  }

  close(reason: VppConnectionError): void {
    if (this.#closed) return;
    this.#write();
    this.#closed = true;
    this.#socket.destroy();
    this.#sink.closed(reason);
  }

  #write(): void {
    if (!this.#closed && this.out.end > 0) this.#socket.write(Buffer.from(this.out.bytes.subarray(0, this.out.end)));
    this.out.truncate(0);
    this.#crumbs = 0;
  }

  readonly #flush = (): void => {
    this.#flushQueued = false;
    this.#write();
    if (this.#sink.unanswered() > 1) return;
    this.#awakeUntil = performance.now() + AWAKE_MS;
    if (!this.#awake) this.#awake = setImmediate(this.#stayAwake);
  };

  readonly #stayAwake = (): void => {
    this.#awake = performance.now() < this.#awakeUntil ? setImmediate(this.#stayAwake) : undefined;
  };

  readonly #received = (size: number): boolean => {
    this.#awakeUntil = 0;
    const input = this.#input;
    const filled = this.#filled + size;
    let at = 0;
    let wanted = 0;
    while (filled - at >= HEADER && !this.#closed) {
      const length = input.view.getUint32(at + LENGTH_AT);
      if (length < 2 || length > MAX_FRAME) {
        this.close(new VppConnectionError(`the peer sent a frame of ${length} bytes: is this VPP's API socket?`));
      } else if (at + HEADER + length > filled) {
        wanted = HEADER + length;
        break;
      } else {
        input.at = at + HEADER;
        at = input.end = input.at + length;
        this.#sink.frame(input);
      }
    }
    // A large frame gets a buffer of its own size, so that it is never joined piece by piece.
    const capacity = Math.max(READ_SIZE, wanted);
    if (capacity !== input.bytes.length) this.#input = new Input(Buffer.allocUnsafeSlow(capacity));
    if (at > 0 || input !== this.#input) input.bytes.copy(this.#input.bytes, 0, at, filled);
    this.#filled = filled - at;
    this.#crumbs = size < CRUMB ? this.#crumbs + 1 : 0;
    if (this.#crumbs < MAX_CRUMBS && this.#sink.unanswered() < BACKLOG) return true;
    this.#crumbs = 0;
    setTimeout(() => this.#socket.resume(), 1);
    return false;
  };
}
