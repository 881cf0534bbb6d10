/** The agent's Unix sockets: one request, ended by a half close, and one answer. */
import { rmSync } from "node:fs";
import { connect, createServer } from "node:net";
import { text } from "node:stream/consumers";

const MAX_REQUEST = 2 * 1024 * 1024;
const MAX_CONNECTIONS = 1024;
const REQUEST_MS = 30_000;

/** Only root may connect. Returns what stops serving. */
export function serve(
  path: string,
  respond: (request: Buffer) => Promise<string>,
  onError: (error: Error) => void,
): () => void {
  const server = createServer({ allowHalfOpen: true }, (socket) => {
    const chunks: Buffer[] = [];
    socket.unref();
    socket.setTimeout(REQUEST_MS, () => socket.destroy());
    socket.on("error", () => {});
    socket.on("data", (chunk) => (socket.bytesRead > MAX_REQUEST ? socket.destroy() : chunks.push(chunk)));
    socket.on("end", () => {
      socket.setTimeout(0);
      respond(Buffer.concat(chunks)).then(
        (answer) => socket.end(answer),
        (error: Error) => onError(socket.destroy() && error),
      );
    });
  });
  server.maxConnections = MAX_CONNECTIONS;
  server.on("error", onError);
  rmSync(path, { force: true });
  const mask = process.umask(0o177);
  server.listen(path);
  process.umask(mask);
  return () => void server.close();
}

/** Gives `undefined` if no agent listens. */
export async function ask(path: string, request: string, timeoutMs = 10_000): Promise<string | undefined> {
  const socket = connect(path).end(request);
  socket.setTimeout(timeoutMs, () => socket.destroy(new Error(`the agent at ${path} does not answer`)));
  try {
    return (await text(socket)) || undefined;
  } catch (error) {
    if (["ENOENT", "ECONNREFUSED", "ECONNRESET", "EPIPE"].includes((error as NodeJS.ErrnoException).code ?? ""))
      return undefined;
    throw error;
  }
}
