/** Something that is wrong with one of Kubernetes' objects. It is a problem in `status`, and an Event on that object. */
export interface Fault {
  readonly kind: "NetworkPolicy" | "Service";
  /** The object, as `namespace/name`. */
  readonly key: string;
  readonly uid?: string | undefined;
  readonly message: string;
}
