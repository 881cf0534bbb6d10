/** Loads a BPF program that needs no maps and no relocation, and therefore no libbpf. */
import { BPF_REQUEST_SIZE, libc } from "./libc.ts";

/** The number of the system call `bpf`. Architectures that came after x86-64 share one table. */
const SYS_BPF = process.arch === "x64" ? 321 : 280;
const BPF_PROG_LOAD = 5;
const BPF_PROG_TYPE_SCHED_CLS = 3;
const INSTRUCTION_SIZE = 8;

/** Gives the descriptor of a program for a tc filter. The caller closes it. */
export function loadTcProgram(instructions: Buffer): number {
  const count = instructions.length / INSTRUCTION_SIZE;
  const program = { type: BPF_PROG_TYPE_SCHED_CLS, count, instructions, licence: "Apache-2.0" };
  return libc.syscall(SYS_BPF, BPF_PROG_LOAD, program, BPF_REQUEST_SIZE);
}
