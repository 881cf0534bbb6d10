/** A dataplane holds back the DNS answers for pods that have rules by name, for as long as an agent takes them. */
import type { Pod } from "../model/pod.ts";
/** Each answer comes as an IP packet, with the ends that the pod will see. */
export type TakeAnswer = (packet: Buffer) => void;

export interface AnswerGate {
  /** Sends a packet on to its pod. */
  release(packet: Buffer, pod: Pod): void;
  /** Answers are held only for two seconds after each call, so that DNS goes on beside an agent that is frozen. */
  renew(): void;
  /** Returns copies of the answers that have gone straight to their pods since the last call, since nobody held them. */
  missed(): Promise<Buffer[]>;
  close(): void;
}
