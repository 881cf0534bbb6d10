/** The command-line options that describe a cluster. */
import { InvalidArgumentError, Option } from "commander";

const DATAPLANES = ["vpp", "ebpf"];

/** Reads a list such as "vpp,ebpf". */
export function parseDataplanes(text) {
  const names = text.split(",").map((name) => name.trim().toLowerCase());
  if (names.length < 2 || names.length > 3 || !names.every((name) => DATAPLANES.includes(name)))
    throw new InvalidArgumentError("Expected two or three of vpp and ebpf, with commas between them.");
  return names;
}

export const kubeProxyOption = () =>
  new Option("--kube-proxy [mode]", "run kube-proxy beside tapwright")
    .choices(["iptables", "nftables"])
    .preset("iptables");

/** Calls `stop` at Ctrl-C and its like. Gives a function that says whether that has happened. */
export function onInterrupt(stop) {
  let interrupted = false;
  for (const signal of ["SIGINT", "SIGTERM", "SIGHUP"]) {
    process.on(signal, () => {
      interrupted = true;
      stop();
    });
  }
  return () => interrupted;
}
