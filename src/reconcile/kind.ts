type Maybe<T> = T | Promise<T>;

/** Plain data with a kind and a stable key. */
export interface Resource {
  readonly kind: string;
  readonly key: string;
  readonly spec: unknown;
}

/** Names a kind and makes its resources. It holds no state, so that intent can be computed anywhere. */
export interface Kind<Spec> {
  (spec: Spec): Resource;
  readonly kind: string;
  readonly key: (spec: Spec) => string;
}

export function defineKind<Spec>(kind: string, key: (spec: Spec) => string): Kind<Spec> {
  return Object.assign((spec: Spec): Resource => ({ kind, key: key(spec), spec }), { kind, key });
}

export interface Operations<Spec> {
  /** Our objects as the system has them now, and no one else's. `wanted` serves kinds that cannot be enumerated. */
  list(wanted: Iterable<Spec>): Maybe<Spec[]>;
  create(spec: Spec): Maybe<unknown>;
  remove(spec: Spec): Maybe<unknown>;
  /** Without it, a changed object is removed and created. */
  update?(spec: Spec, current: Spec): Maybe<unknown>;
  /** The command with which a person sees the object. */
  showCommand(spec: Spec): string;
  /** Objects are changed one by one, in the order of intent, rather than pipelined. */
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
