"""What variants of a network cost, without importing torch."""

import archdsl

for unit in ("FeaPro1", "FeaPro2"):
    for growth in (12, 24, 40):
        report = archdsl.analyze("expnet", unit=unit, growth=growth)
        memory = report.memory(batch=64).training / 1e9
        print(f"{unit}, growth {growth}: {report.parameters:>9,} parameters, {report.macs:>11,} MACs, {memory:.1f} GB")
