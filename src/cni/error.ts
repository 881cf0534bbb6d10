/** The errors of the CNI specification. */
export const CODE = {
  VERSION: 1,
  UNKNOWN: 3,
  ENVIRONMENT: 4,
  DECODE: 6,
  CONFIG: 7,
  LATER: 11,
  UNAVAILABLE: 50,
  FAILED: 999,
} as const;

export class CniError extends Error {
  readonly code: number;

  constructor(code: number, message: string) {
    super(message);
    this.code = code;
  }
}
