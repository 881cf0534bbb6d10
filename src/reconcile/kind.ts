type Maybe<T> = T | Promise<T>;

/** Plain data with a kind and a stable key. */
export interface Resource {
  readonly kind: string;
  readonly key: string;
  readonly spec: unknown;
}

/** Names a kind and makes its resources. It holds no state, so that the desired state can be built anywhere. */
export interface Kind<Spec> {
  (spec: Spec): Resource;
  readonly kind: string;
  readonly key: (spec: Spec) => string;
}

export function defineKind<Spec>(kind: string, key: (spec: Spec) => string): Kind<Spec> {
  return Object.assign((spec: Spec): Resource => ({ kind, key: key(spec), spec }), { kind, key });
}

export interface Operations<Spec> {
  /** Reads our objects as the system has them now, and no one else's. `wanted` serves kinds that cannot be enumerated. */
  list(wanted: Iterable<Spec>): Maybe<Spec[]>;
  /** Reads the one object that has the key of `spec`. Give this where `list` costs what the whole node holds. */
  get?(spec: Spec): Maybe<Spec | undefined>;
  /**
   * Digests all that `list` would read, at far less cost. The periodic resync skips `list` while the digest stays the
   * same, so give this for a kind with thousands of objects.
   */
  fingerprint?(): Maybe<string>;
  create(spec: Spec): Maybe<unknown>;
  remove(spec: Spec): Maybe<unknown>;
  /** Changes an object in place. Without this, a changed object is removed and created. */
  update?(spec: Spec, current: Spec): Maybe<unknown>;
  /** Returns the command with which a person sees the object. */
  showCommand(spec: Spec): string;
  /** Objects are changed one by one, in the order in which they were asked for, rather than pipelined. */
  readonly serial?: boolean;
  /** Old objects could stand in the way of new ones, so they go first, and with them whatever hangs on them. */
  readonly removeFirst?: boolean;
}

export interface Handler extends Operations<unknown> {
  readonly kind: string;
  key(spec: unknown): string;
}

export function handle<Spec>({ kind, key }: Kind<Spec>, operations: Operations<Spec>): Handler {
  return { kind, key, ...operations } as Handler;
}

/** Handlers that do one part of a dataplane's work, in the order in which their objects are created. */
export interface Stage {
  readonly name: string;
  readonly handlers: readonly Handler[];
}

/** The system that a reconciler works on. */
export interface Target {
  /** Objects are created in the order of the stages, and removed against it. */
  readonly stages: readonly Stage[];
  /** Reads what several handlers rely on. A pass calls this once, before it first lists a kind. */
  refresh?(): Promise<void>;
}
