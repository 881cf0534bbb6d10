/**
 * Asks a DNS server for a name, and connects to the last address of the answer at once:
 *   look-up.js SERVER udp|tcp A|AAAA NAME PORT
 * It waits less long than TCP does before it repeats a SYN, so only a first packet that passes counts.
 */

import { createSocket } from "node:dgram";
import { once } from "node:events";
import { connect, isIPv6 } from "node:net";
import { decode, encode, streamDecode, streamEncode } from "dns-packet";

const [server, transport, type, name, port] = process.argv.slice(2);
const query = {
  type: "query",
  id: 1,
  questions: [{ type, name }],
  additionals: [{ type: "OPT", name: ".", udpPayloadSize: 4096 }],
};
const within = (ms) => ({ signal: AbortSignal.timeout(ms) });

async function ask() {
  if (transport === "udp") {
    const socket = createSocket(isIPv6(server) ? "udp6" : "udp4");
    socket.send(encode(query), 53, server);
    return decode((await once(socket, "message", within(3000)))[0]);
  }
  const socket = connect(53, server);
  socket.write(streamEncode(query));
  return streamDecode((await once(socket, "data", within(3000)))[0]);
}

const address = (await ask()).answers.at(-1).data;
const connected = await once(connect(Number(port), address), "connect", within(900)).then(Boolean, () => false);
console.log(JSON.stringify({ address, connected }));
process.exit(0);
