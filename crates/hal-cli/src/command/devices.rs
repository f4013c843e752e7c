//! `hal devices`.

use anyhow::Result;
use hal_core::DeviceInfo;
use serde_json::{Value, json};

use crate::device::registry;
use crate::terminal::{bytes, count, say};

#[derive(Debug, Default, clap::Args)]
#[group(skip)]
pub(crate) struct Args {
    /// Print JSON, with each device's features, limits and properties.
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let registry = registry();
    let drivers = registry.drivers().iter().map(|driver| (driver.name(), driver.devices()));
    if args.json {
        let drivers = drivers.map(|(name, devices)| {
            let unavailable = devices.as_ref().err().map(ToString::to_string);
            let devices: Vec<_> = devices.iter().flatten().map(to_json).collect();
            json!({ "driver": name, "devices": devices, "unavailable": unavailable })
        });
        return Ok(say!("{}", Value::from_iter(drivers))?);
    }
    for (name, devices) in drivers {
        match devices {
            Ok(devices) if devices.is_empty() => say!("{name}: no devices")?,
            Ok(devices) => devices.iter().try_for_each(print)?,
            Err(error) => say!("{name}: unavailable: {error}")?,
        }
    }
    Ok(())
}

fn print(info: &DeviceInfo) -> Result<()> {
    let units = count(info.compute_units as usize, "compute unit");
    say!("{}://{}: {}, {}, {units}", info.driver, info.ordinal, info.name, bytes(info.memory))?;
    say!("  stable URI: {}", info.uri)?;
    say!("  loads: {}", info.formats.join(", "))?;
    for (label, wanted) in [("has", true), ("lacks", false)] {
        let features = info.features.by_name().filter(|&(_, is_there)| is_there == wanted);
        let names: Vec<_> = features.map(|(name, _)| name).collect();
        if !names.is_empty() {
            say!("  {label}: {}", names.join(", "))?;
        }
    }
    Ok(())
}

fn to_json(info: &DeviceInfo) -> Value {
    json!({
        "ordinal": info.ordinal,
        "uri": info.uri,
        "name": info.name,
        "memory": info.memory,
        "compute_units": info.compute_units,
        "formats": info.formats,
        "features": Value::from_iter(info.features.by_name()),
        "properties": info.properties,
        "limits": {
            "grid": info.limits.grid,
            "workgroup_size": info.limits.workgroup_size,
            "workgroup_threads": info.limits.workgroup_threads,
            "shared_memory": info.limits.shared_memory,
            "cluster_workgroups": info.limits.cluster_workgroups,
        },
    })
}
