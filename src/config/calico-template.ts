/** Calico VPP's startup template, less what tapwright has to decide itself. */
const SECTION = /([\w-]+)\s*\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}/g;
const OWN_SETTINGS = /\b(cli-listen|socket-name|pidfile|exec|startup-config|runtime-dir)\s+\S+/g;

export function splitTemplate(template: string): { extraConfig: string; plugins: string[]; notices: string[] } {
  const plugins: string[] = [];
  const notices: string[] = [];
  const extraConfig = template.replace(/#.*/g, "").replace(SECTION, (whole, name: string, body: string) => {
    if (name === "plugins") {
      // Without a list of devices, it would take every NIC that is down.
      for (const [, plugin = ""] of body.matchAll(/\bplugin\s+([\w-]+)(?:\.so)?\s*\{\s*enable\s*\}/g))
        if (plugin !== "dpdk_plugin") plugins.push(plugin);
      return "";
    }
    if (name === "dpdk")
      notices.push("CALICOVPP_CONFIG_TEMPLATE: its dpdk section is replaced by one made from the uplinks' settings.");
    if (name === "dpdk" || name === "socksvr") return "";
    return name === "unix" || name === "statseg" ? `${name} {${body.replace(OWN_SETTINGS, "")}}` : whole;
  });
  return { extraConfig, plugins, notices };
}
