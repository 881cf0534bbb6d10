/** What most calls to VPP's API need. */
import { VppError } from "../../vpp-api/index.ts";
import { type Family } from "../model/address.ts";

/** VPP's "no index". */
export const NONE = 0xffffffff;

export const af = (family: Family): number => (family === 4 ? 0 : 1);

/** Gives `undefined` if VPP refuses the call with one of `codes`: for asking about, or removing, what may not be there. */
export async function ignoringRefusal<T>(codes: readonly string[], call: Promise<T>): Promise<T | undefined> {
  try {
    return await call;
  } catch (error) {
    if (error instanceof VppError && codes.includes(error.code)) return undefined;
    throw error;
  }
}
