/** A pod's devices go with a dataplane. What others have set on them is kept in records until the next one has made them anew. */

import { findLink, isUp, requireLink } from "../linux/netlink/link.ts";
import { applySettings, type DeviceSettings, readSettings } from "../linux/pod/device-settings.ts";
import { chosenMtu, interfaceLinks } from "../linux/pod/interface-link.ts";
import { inPod, type PodDevice, podLinks } from "../linux/pod/link.ts";
import type { Log } from "../model/log.ts";
import { podKey } from "../model/pod.ts";
import { forEachInSlices } from "../model/slices.ts";
import type { Handler } from "../reconcile/kind.ts";
import { DamagedRecord, type RecordStore, type RecordType } from "../store/records.ts";

const RECORD: RecordType<DeviceSettings> = { migrations: [], vital: false };

const recordName = ({ netnsCookie, ifName }: PodDevice): string =>
  `devices/${netnsCookie}-${Buffer.from(ifName).toString("hex")}.json`;

/** This never throws, since nothing about a pod may hold up a release. */
export function noteSettings(records: RecordStore, devices: readonly PodDevice[], log: Log): Promise<void> {
  return forEachInSlices(devices, (device) => {
    try {
      const settings = inPod(device, (namespace) => {
        const link = findLink(namespace.netlink, device.ifName);
        return link && isUp(link) ? readSettings(namespace, link) : undefined;
      });
      if (settings) records.write(RECORD, recordName(device), settings);
    } catch (error) {
      log.warn(`cannot record the settings of ${podKey(device)}: ${(error as Error).message}`);
    }
  });
}

export const forgetSettings = (records: RecordStore, device: PodDevice): void =>
  records.remove(RECORD, recordName(device));

/** Call this when a device has been set up. It does nothing unless that device takes another's place. */
function restoreSettings(records: RecordStore, device: PodDevice): void {
  const warn = ({ message }: Error): void => records.warn(`${podKey(device)} has lost a setting: ${message}`);
  try {
    const settings = records.read(RECORD, recordName(device));
    if (!settings) return;
    inPod(device, (namespace) => {
      const link = requireLink(namespace.netlink, device.ifName);
      if (link.index !== settings.link.index)
        applySettings(namespace, link, settings, chosenMtu(settings.link) ?? link.mtu).forEach(warn);
    });
  } catch (error) {
    if (!(error instanceof DamagedRecord)) throw error;
    warn(error);
  }
  forgetSettings(records, device);
}

/** The handlers of the pods' own sides of their devices, in the order in which they must run. */
export function deviceHandlers(records: RecordStore): Handler[] {
  const restore = (device: PodDevice): void => restoreSettings(records, device);
  return [interfaceLinks(restore), podLinks(restore)];
}
