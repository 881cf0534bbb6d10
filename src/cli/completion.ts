/** Shell completion, made from the commands as they are defined. */
import type { Command } from "commander";

export const SHELLS = ["bash", "zsh", "fish"] as const;
export type Shell = (typeof SHELLS)[number];

const flagsOf = (command: Command | null): string[] =>
  command ? [...command.options.flatMap(({ long }) => long ?? []), ...flagsOf(command.parent)] : ["--help"];

/** Returns each command's name with the words that may follow it, the innermost commands first. */
function wordsAfter(command: Command): [name: string, words: string][] {
  const choices = command.registeredArguments.flatMap(({ argChoices = [] }) => argChoices);
  const words = [...command.commands.map((each) => each.name()), ...choices, ...flagsOf(command)];
  const path = (each: Command | null): string[] => (each?.parent ? [...path(each.parent), each.name()] : []);
  return [...command.commands.flatMap(wordsAfter), [path(command).join(" "), words.join(" ")]];
}

function forBash(program: Command): string {
  const cases = wordsAfter(program).map(([name, words]) => `    ${name ? `*" ${name} "*` : "*"}) words="${words}" ;;`);
  return `_tapwright() {
  local words
  case "\${COMP_WORDS[*]:0:$COMP_CWORD} " in
    *" --config " | *" -c " | *" --output " | *-dir" ") return ;;
${cases.join("\n")}
  esac
  COMPREPLY=($(compgen -W "$words" -- "\${COMP_WORDS[COMP_CWORD]}"))
}
complete -o default -F _tapwright tapwright`;
}

/** zsh runs bash's completion functions once these are loaded. Many users' own files have run `compinit` already. */
const BASH_IN_ZSH = `(( $+functions[compdef] )) || { autoload -U compinit && compinit; }
autoload -U +X bashcompinit && bashcompinit
`;

function forFish(program: Command): string {
  const condition = (name: string): string =>
    name
      ? name
          .split(" ")
          .map((word) => `__fish_seen_subcommand_from ${word}`)
          .join("; and ")
      : "__fish_use_subcommand";
  return wordsAfter(program)
    .map(([name, words]) => `complete -c tapwright -n "${condition(name)}" -a "${words}"`)
    .join("\n");
}

export function completionScript(program: Command, shell: Shell): string {
  if (shell === "fish") return forFish(program);
  return `${shell === "zsh" ? BASH_IN_ZSH : ""}${forBash(program)}`;
}
