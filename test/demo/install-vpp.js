import { execFileSync } from "node:child_process";
import { createHash } from "node:crypto";
import { mkdirSync, readFileSync, rmSync, writeFileSync } from "node:fs";

const PACKAGES = ["libvppinfra", "vpp", "vpp-plugin-core"];
const RELEASE = "26.06";

async function download(url) {
  const response = await fetch(url, { signal: AbortSignal.timeout(300_000) }).catch((cause) => {
    throw new Error(`cannot reach ${url}: ${cause.cause?.message ?? cause.message}`, { cause });
  });
  if (!response.ok) throw new Error(`${url}: HTTP ${response.status}`);
  return Buffer.from(await response.arrayBuffer());
}

const output = (...argv) => execFileSync(argv[0], argv.slice(1), { encoding: "utf8" }).trim();

/**
 * Unpacks fd.io's release packages into `folder`. Installing them would start a VPP service and reserve hugepages.
 * Returns the folder to put on PATH.
 */
export async function installVpp(folder, repository) {
  const system = Object.fromEntries(
    readFileSync("/etc/os-release", "utf8")
      .split("\n")
      .map((line) => line.replaceAll('"', "").split("=")),
  );
  const base = repository ?? `https://packagecloud.io/fdio/release/${system.ID}`;
  const index = `${base}/dists/${system.VERSION_CODENAME}/main/binary-${output("dpkg", "--print-architecture")}/Packages`;
  const entries = (await download(index))
    .toString()
    .split(/\n\n+/)
    .map((entry) => Object.fromEntries([...entry.matchAll(/^(\w+): (.*)$/gm)].map(([, key, value]) => [key, value])));
  const chosen = PACKAGES.map((name) => {
    const entry = entries.find(({ Package, Version }) => Package === name && Version.startsWith(RELEASE));
    if (!entry) throw new Error(`${index} lists no ${name} ${RELEASE}`);
    return entry;
  });
  const files = await Promise.all(chosen.map(({ Filename }) => download(`${base}/${Filename}`)));
  chosen.forEach(({ Package, SHA256 }, position) => {
    if (createHash("sha256").update(files[position]).digest("hex") !== SHA256)
      throw new Error(`${Package}: its checksum is wrong`);
  });

  rmSync(folder, { recursive: true, force: true });
  mkdirSync(`${folder}/bin`, { recursive: true });
  for (const file of files) execFileSync("dpkg-deb", ["-x", "-", `${folder}/root`], { input: file });
  const libraries = chosen
    .flatMap(({ Depends = "" }) => Depends.split(", "))
    .filter((each) => each && !PACKAGES.includes(each.split(" ")[0]));
  if (libraries.length > 0)
    execFileSync("apt-get", ["satisfy", "-y", "-qq", "--no-install-recommends", libraries.join(", ")], {
      stdio: "inherit",
    });
  for (const name of ["vpp", "vppctl"]) {
    const script = `#!/bin/sh\nusr=$(dirname "$0")/../root/usr\nLD_LIBRARY_PATH=$usr/lib/${output("gcc", "-print-multiarch")} exec "$usr/bin/${name}" "$@"\n`;
    writeFileSync(`${folder}/bin/${name}`, script, { mode: 0o755 });
  }
  return `${folder}/bin`;
}
