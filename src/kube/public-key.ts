/** A node's public WireGuard key is an annotation of its Node. */
import type { ApiClient } from "./client.ts";

export const KEY_ANNOTATION = "tapwright.io/wireguard-public-key";

/** Given `null`, this takes the key away. The status subresource may write annotations, and not the Node's spec. */
export const publishKey = (client: ApiClient, node: string, key: string | null): Promise<void> =>
  client.write("PATCH", `/api/v1/nodes/${encodeURIComponent(node)}/status`, {
    metadata: { annotations: { [KEY_ANNOTATION]: key } },
  });
