import { defineConfig } from "vitest/config";

const project = (name, seconds, order, more = {}) => ({
  test: {
    name,
    include: [`test/${name}/**/*.test.js`],
    testTimeout: seconds * 1000,
    hookTimeout: seconds * 1000,
    sequence: { groupOrder: order },
    ...more,
  },
});

/** A guest has two CPUs. Two guests on two cores each take three times as long as one alone. */
const ONE_AT_A_TIME = { poolOptions: { forks: { singleFork: true } } };

export default defineConfig({
  test: {
    maxWorkers: 2,
    globalSetup: "test/rig/announce.js",
    projects: [project("unit", 60, 0), project("lab", 240, 1), project("guest", 900, 2, ONE_AT_A_TIME)],
  },
});
