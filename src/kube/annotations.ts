/** The watch on pods keeps no annotations, so those of a new pod are asked for when it is connected. */
import { json } from "node:stream/consumers";
import type { V1Pod } from "@kubernetes/client-node";
import type { Workload } from "../model/pod.ts";
import type { ClusterFollower } from "./follow.ts";

const ANSWER_MS = 2000;

/** A pod is connected without its annotations if the API server does not have it, as a static pod's does not at first. */
export async function annotationsOf(
  { client, contact }: ClusterFollower,
  { namespace, name }: Workload,
): Promise<Record<string, string> | undefined> {
  if (!client || contact.failure) return undefined;
  const path = `/api/v1/namespaces/${encodeURIComponent(namespace)}/pods/${encodeURIComponent(name)}`;
  const pod = await client
    .get(path, {}, AbortSignal.timeout(ANSWER_MS))
    .then(json)
    .catch(() => undefined);
  return (pod as V1Pod | undefined)?.metadata?.annotations;
}
