/** A command that `kubectl exec` has started gets no signal when kubectl ends. Its input closes, or at least falls silent. */

const SILENCE_MS = 15_000;
const LAST_WORDS_MS = 2000;

export function endWithInput(): void {
  const end = (): void => {
    setTimeout(() => process.exit(1), LAST_WORDS_MS).unref();
    process.kill(process.pid, "SIGTERM");
  };
  const timer = setTimeout(end, SILENCE_MS).unref();
  process.stdin
    .on("data", () => timer.refresh())
    .on("end", end)
    .on("error", end);
  process.stdin.unref?.();
}

const UNATTENDED_SECONDS = 600;

/** Returns after how long a recording must stop by itself. In a pod, only a terminal or a tether shows that somebody is still there. */
export function secondsToRecord({
  seconds,
  tethered,
}: {
  readonly seconds?: number | undefined;
  readonly tethered: boolean;
}): number | undefined {
  if (seconds || tethered || process.stdin.isTTY || !process.env.KUBERNETES_SERVICE_HOST) return seconds;
  console.error(
    `this stops after ${UNATTENDED_SECONDS} s, since an interrupted kubectl exec would not stop it. Give --seconds for longer.`,
  );
  return UNATTENDED_SECONDS;
}
