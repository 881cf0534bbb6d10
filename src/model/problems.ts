/** This error lists what keeps the node from running. Each problem comes with its remedy. */
export class Problems extends Error {
  readonly problems: readonly string[];

  constructor(problems: readonly string[]) {
    super(problems.join("\n"));
    this.problems = problems;
  }
}

/** These problems are in the config or the command line, as opposed to the host. */
export class ConfigProblems extends Problems {}

/** Nothing is wrong with the node, but a program that it needs is not there yet. */
export class Awaited extends Problems {}
