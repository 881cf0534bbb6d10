import { join } from "node:path";
import winston from "winston";
import type { Config } from "../model/settings.ts";

export type Log = Pick<winston.Logger, "error" | "warn" | "info" | "debug" | "level">;

const { combine, timestamp, json, colorize, printf } = winston.format;

/** To standard error: readable on a terminal, JSON otherwise. */
export function createLog({ logLevel, logDir }: Pick<Config, "logLevel" | "logDir">): Log {
  const line = printf(({ timestamp: time, level, message }) => `${String(time)} ${level} ${String(message)}`);
  const structured = combine(timestamp(), json());
  const format = process.stderr.isTTY ? combine(timestamp({ format: "HH:mm:ss.SSS" }), colorize(), line) : structured;
  const log = winston.createLogger({
    level: logLevel,
    transports: [new winston.transports.Stream({ stream: process.stderr, format })],
  });
  // A closed terminal or a full disk must not end an agent that holds the NIC.
  process.stderr.on("error", () => {});
  log.on("error", () => {});
  try {
    if (logDir) {
      const filename = join(logDir, "tapwright.log");
      log.add(
        new winston.transports.File({ filename, format: structured, maxsize: 10_000_000, maxFiles: 3, tailable: true }),
      );
    }
  } catch (error) {
    log.warn(`cannot log to ${logDir}: ${(error as Error).message}`);
  }
  return log;
}
