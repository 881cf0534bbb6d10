import { RETVAL_NAMES } from "./generated/retvals.ts";

/** VPP answered with a non-zero retval. */
export class VppError extends Error {
  override readonly name = "VppError";
  /** VPP's name for the retval, such as NO_SUCH_FIB. */
  readonly code: string;
  readonly request: string;
  readonly retval: number;

  /** `explanation` is the reply's `error_string`. Such replies number their errors from another table. */
  constructor(request: string, retval: number, explanation?: string) {
    const code = (explanation === undefined ? RETVAL_NAMES[retval] : undefined) ?? "ERROR";
    super(`${request}: ${explanation || code} (${retval})`);
    this.code = code;
    this.request = request;
    this.retval = retval;
  }
}

/** There is no connection, or it ended before the answer came. The request may have taken effect. */
export class VppConnectionError extends Error {
  override readonly name = "VppConnectionError";
}

/** VPP stayed silent for too long. The request may still take effect. */
export class VppTimeoutError extends Error {
  override readonly name = "VppTimeoutError";
}

/** This VPP lacks a message, or defines it differently. Nothing was sent. */
export class VppIncompatibleError extends Error {
  override readonly name = "VppIncompatibleError";
}

/** A value does not fit its field, or a message is shorter than its layout. */
export class VppCodecError extends Error {
  override readonly name = "VppCodecError";
}
