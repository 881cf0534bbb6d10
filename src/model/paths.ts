import { createHash } from "node:crypto";
import { fileURLToPath } from "node:url";

/** Everything that an agent shares a machine by derives from its runDir. */
export class RunPaths {
  readonly root: string;

  constructor(runDir: string) {
    this.root = runDir;
  }

  get lock(): string {
    return `${this.root}/lock`;
  }
  get control(): string {
    return `${this.root}/agent.sock`;
  }
  get cni(): string {
    return `${this.root}/cni.sock`;
  }
  get takeover(): string {
    return `${this.root}/takeover.json`;
  }
  get cluster(): string {
    return `${this.root}/cluster.json`;
  }
  get pods(): string {
    return `${this.root}/pods`;
  }
  get parking(): string {
    return `${this.root}/netns`;
  }
  get ebpf(): string {
    return `${this.root}/ebpf.json`;
  }
  get bpf(): string {
    return `${this.root}/bpf`;
  }
  get vpp(): string {
    return `${this.root}/vpp`;
  }
  /** For names in places that all agents share, such as /dev/shm. */
  get instance(): string {
    return `tapwright-${createHash("sha256").update(this.root).digest("hex").slice(0, 12)}`;
  }
}

/** A file shipped in the package, by its path from the package's root. */
export const packaged = (path: string): string =>
  fileURLToPath(new URL(path, import.meta.url.replace(/(dist\/)?src\/model\/paths\.\w+$/, "")));
