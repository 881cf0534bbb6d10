/** The watch on pods keeps neither annotations nor host ports, so a new pod's are asked for when it is connected. */
import { json } from "node:stream/consumers";
import type { V1Pod } from "@kubernetes/client-node";
import type { PodSpec, Workload } from "../model/pod.ts";
import { ApiError, NOT_FOUND } from "./client.ts";
import type { ClusterFollower } from "./follow.ts";

const ANSWER_MS = 2000;

/** A pod is connected without these if the API server does not have it, as is the case at first for a static pod. */
export async function podSpecOf(
  { client }: ClusterFollower,
  { namespace, name, uid }: Workload,
): Promise<PodSpec | undefined> {
  // The server is asked even while the watches fail, since they take a while to notice that it is back.
  if (!client) return undefined;
  const path = `/api/v1/namespaces/${encodeURIComponent(namespace)}/pods/${encodeURIComponent(name)}`;
  const pod = (await client
    .get(path, {}, AbortSignal.timeout(ANSWER_MS))
    .then(json)
    .catch((error: Error) => {
      if (!(error instanceof ApiError && error.status === NOT_FOUND)) throw error;
    })) as V1Pod | undefined;
  if (!pod) return undefined;
  const { annotations, uid: ownUid } = pod.metadata ?? {};
  // A static pod's object is only a mirror, with a UID of its own. Any other with the same name is another pod.
  if (uid !== undefined && uid !== ownUid && uid !== annotations?.["kubernetes.io/config.mirror"]) return undefined;
  const ports = (pod.spec?.containers ?? []).flatMap((container) => container.ports ?? []);
  return { annotations, portMappings: ports.filter(({ hostPort, protocol }) => hostPort && protocol !== "SCTP") };
}
