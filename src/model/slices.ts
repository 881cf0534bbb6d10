/**
 * Long work is done in slices, between which the event loop runs. A probe's answer and the watch on VPP then wait for
 * one slice at most, however large the node is.
 */
import { setImmediate as nextTurn } from "node:timers/promises";

const SLICE_MS = 10;

let sliceStart: number | undefined;

function endSlice(): void {
  sliceStart = undefined;
}

/** Reports whether the work that has asked since the event loop last ran has used up its time. */
export function sliceIsOver(): boolean {
  if (sliceStart !== undefined) return performance.now() - sliceStart > SLICE_MS;
  sliceStart = performance.now();
  setImmediate(endSlice);
  return false;
}

export const nextSlice = (): Promise<void> => nextTurn();

export async function forEachInSlices<Item>(items: Iterable<Item>, visit: (item: Item) => void): Promise<void> {
  for (const item of items) {
    visit(item);
    if (sliceIsOver()) await nextSlice();
  }
}

/** Converts each item, and leaves out those for which `convert` gives `undefined`. */
export async function mapInSlices<Item, Result>(
  items: Iterable<Item>,
  convert: (item: Item) => Result | undefined,
): Promise<Result[]> {
  const results: Result[] = [];
  await forEachInSlices(items, (item) => {
    const result = convert(item);
    if (result !== undefined) results.push(result);
  });
  return results;
}
