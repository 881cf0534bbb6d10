import { connect, type Socket } from "node:net";
import { Input } from "./decode.ts";
import { Output } from "./encode.ts";
import { VppConnectionError } from "./errors.ts";

const HEADER = 16;
const LENGTH_AT = 8;
const READ_SIZE = 256 * 1024;
/** VPP has no limit. Its largest answer, `get_api_json` with every plugin, is about a tenth of this. */
const MAX_FRAME = 128 * 1024 * 1024;

export interface FrameSink {
  /** One message, from `input.at` to `input.end`. The bytes are reused after the call. */
  frame(input: Input): void;
  closed(reason: VppConnectionError): void;
}

/** VPP's framing over a Unix stream socket. Frames written in one tick leave in one write. */
export class FrameSocket {
  /** Append frames with `begin` and `finish`. */
  readonly out = new Output(64 * 1024);
  readonly #socket: Socket;
  readonly #sink: FrameSink;
  #input = new Input(Buffer.allocUnsafeSlow(READ_SIZE));
  #filled = 0;
  #flushQueued = false;
  #closed = false;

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
    if (this.#flushQueued) return;
    this.#flushQueued = true;
    process.nextTick(this.#flush);
  }

  abandon(at: number): void {
    this.out.truncate(at - HEADER);
  }

  close(reason: VppConnectionError): void {
    if (this.#closed) return;
    this.#closed = true;
    this.#socket.destroy();
    this.#sink.closed(reason);
  }

  readonly #flush = (): void => {
    this.#flushQueued = false;
    if (!this.#closed) this.#socket.write(Buffer.from(this.out.bytes.subarray(0, this.out.end)));
    this.out.truncate(0);
  };

  readonly #received = (size: number): boolean => {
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
    return true;
  };
}
