/** A VPP that is set up with `vppctl` alone, as the peer of a benchmark. */

/** Gives what runs commands in a VPP, and throws at an answer that is a complaint. */
export const vppctlAt =
  (machine, socket) =>
  async (...commands) => {
    const answer = await machine.sh(commands.map((command) => `vppctl -s ${socket} '${command}'`).join("\n"));
    if (/unknown |parse error|^packet-generator \w+:/m.test(answer)) throw new Error(answer);
    return answer.replaceAll("\r", "");
  };

/** `plugins` are enabled besides af_packet. The result runs commands, and has VPP's `pid`. */
export async function bareVpp(lab, namespace, plugins = []) {
  const { machine } = lab;
  const folder = `/run/lab/bare-${namespace}`;
  const enabled = ["af_packet", ...plugins].map((name) => `plugin ${name}_plugin.so { enable }`).join(" ");
  const text = `unix { nodaemon cli-listen ${folder}/cli.sock runtime-dir ${folder} }
api-segment { prefix bare-${namespace} }
statseg { socket-name ${folder}/stats.sock }
buffers { buffers-per-numa 32768 page-size default }
plugins { plugin default { disable } ${enabled} }`;
  await machine.call("write", { path: `${folder}/startup.conf`, text });
  const pid = await lab.daemon(namespace, ["vpp", "-c", `${folder}/startup.conf`], `${folder}/log`);
  const vppctl = vppctlAt(machine, `${folder}/cli.sock`);
  await lab.until(() => vppctl("show version"));
  return Object.assign(vppctl, { pid });
}

/** The commands that give a bare VPP a Linux link, with the rings that tapwright would choose. */
export const afPacket = (link, mac) => [
  `create host-interface v2 name ${link} hw-addr ${mac} rx-size 67584 tx-size 67584 rx-per-block 512 tx-per-block 512`,
  `set interface rx-mode host-${link} interrupt`,
  `set interface state host-${link} up`,
];
