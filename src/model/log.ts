/** Where messages for the operator go. No call ever waits for the reader. */
export interface Log {
  level: string;
  /** The latest lines, for a bug report. */
  readonly recent?: readonly string[];
  error(message: string): unknown;
  warn(message: string): unknown;
  info(message: string): unknown;
  debug(message: string): unknown;
}
