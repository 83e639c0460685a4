# What NVIDIA's Xids and SXids mean. docs/faults.md explains the keys.
# Actions follow NVIDIA's catalogue of immediate actions where it names one. The others, and all culprits,
# are model-labelled. A code that is not listed is recorded and never acted on.
xids:
  # An application's own errors
  11: &app {explanation: an application sent a malformed command stream, culprit: user, scope: process}
  13: {<<: *app, explanation: a CUDA kernel raised an exception, escalates: across-users}
  25: {<<: *app, explanation: an application sent an illegal command}
  31: {<<: *app, explanation: an application used an invalid GPU address, escalates: across-users}
  43: {<<: *app, explanation: the GPU stopped an application after its error, symptom: true}
  69: {<<: *app, explanation: an application misused the graphics engine}
  137: {<<: *app, explanation: an application reached memory over NVLink that it may not use}
  45: {explanation: the driver cleaned up after an earlier error or a killed process, severity: info, scope: process, collateral: true}
  174: {explanation: the driver ended a process after an error on its channel, scope: process, symptom: true}

  # Errors that end one process, which it or the GPU may have caused
  8: &engine {explanation: a piece of work did not end in time, scope: process, action: restart-app, restart: failed}
  32: {<<: *engine, explanation: "commands were garbled on their way to the GPU, as by a poor PCIe link"}
  80: {<<: *engine, explanation: commands failed their checksum}
  60: {<<: *engine, explanation: the security engine raised an exception}
  142: {<<: *engine, explanation: a video encoder failed}
  39: &copy {<<: *engine, explanation: a copy engine failed}
  40: *copy
  41: *copy
  70: *copy
  71: *copy
  72: *copy
  75: *copy
  76: *copy
  77: *copy
  85: *copy
  126: *copy
  127: *copy
  128: *copy
  129: *copy
  130: *copy
  131: *copy
  132: *copy
  133: *copy
  134: *copy
  135: *copy
  68: &video {<<: *engine, explanation: a video decoder failed}
  83: *video
  84: *video
  88: *video
  89: *video
  96: *video
  97: *video
  98: *video
  82: &jpeg {<<: *engine, explanation: a JPEG decoder failed}
  99: *jpeg
  100: *jpeg
  101: *jpeg
  102: *jpeg
  103: *jpeg
  104: *jpeg
  105: *jpeg
  86: &flow {<<: *engine, explanation: an optical flow engine failed}
  139: *flow

  # Memory
  48: &memory {explanation: an uncorrectable memory error, culprit: hardware, action: reset-gpu, memory: true}
  63: {<<: *memory, explanation: a bad memory row or page is marked for repair at the next reset,
    action: reset-when-idle}
  64: {<<: *memory, explanation: a bad memory row or page could not be marked for repair}
  92: {explanation: a high rate of corrected memory errors, culprit: hardware}
  94: {<<: *memory, explanation: a memory error that was contained to one application, action: restart-app, scope: process}
  95: {<<: *memory, explanation: a memory error that was not contained, taints: true}
  140: {<<: *memory, explanation: a memory error that the driver could not handle, taints: true}
  160: {explanation: a bad memory channel is marked for repair, culprit: hardware}
  161: {explanation: a bad memory channel has no spare, culprit: hardware, severity: error}
  168: {explanation: the GPU has less usable memory than it should, culprit: hardware, action: reset-gpu, restart: failed}
  171: {explanation: the uncorrectable error was in DRAM, culprit: hardware, symptom: true}
  172: {explanation: the uncorrectable error was in SRAM, culprit: hardware, symptom: true}
  175: {explanation: the GPU's memory system failed, culprit: hardware, action: reset-gpu}

  # NVLink, and the link to the processor
  74: &link {explanation: an NVLink failed, culprit: hardware, action: reset-gpu, scope: nvlink-domain}
  136: {<<: *link, explanation: an NVLink could not be brought up, restart: failed}
  144: &unit {<<: *link, explanation: an error in NVLink's SAW unit, escalates: if-fatal}
  145: {<<: *unit, explanation: an error in NVLink's RLW unit}
  146: {<<: *unit, explanation: an error in NVLink's TLW unit}
  147: {<<: *unit, explanation: an error in NVLink's TREX unit}
  148: {<<: *unit, explanation: an error in NVLink's NVLPW unit}
  149: {<<: *unit, explanation: an error in NVLink's NETIR unit}
  150: {<<: *unit, explanation: an error in NVLink's MSE unit}
  155: {explanation: software took an NVLink down, action: reset-gpu}
  166: {explanation: an encrypted NVLink was used before it was ready, action: reset-gpu}
  170: {explanation: an NVLink failed in confidential mode, action: reset-gpu}
  121: {explanation: a corrected error on the link between the processor and the GPU, culprit: hardware}
  159: {explanation: an error on the coherent link between the processor and the GPU, action: reset-gpu}
  173: {explanation: the link between the processor and the GPU failed, culprit: hardware, action: reboot}

  # PCIe and power
  54: {explanation: the GPU has no auxiliary power, culprit: hardware, action: drain}
  79: {explanation: the GPU fell off the PCIe bus, culprit: hardware, action: reboot, taints: true}
  167: {explanation: a PCIe transfer timed out for good, culprit: hardware, action: reset-gpu}
  176: {explanation: corrected errors on the GPU's PCIe link, culprit: hardware}
  162: {explanation: power smoothing is on again, culprit: hardware, severity: info}
  163: {explanation: power smoothing has switched off, culprit: hardware}
  164: {explanation: the power smoothing circuit is nearly worn out, culprit: hardware}
  165: {explanation: the power smoothing circuit is worn out, culprit: hardware}

  # The device and its firmware
  46: {explanation: the GPU stopped making progress, action: reset-gpu}
  62: {explanation: the GPU's power controller halted, culprit: hardware, action: reset-gpu}
  109: {explanation: the GPU could not switch between contexts, action: reset-gpu}
  110: {explanation: the GPU reported a security fault, culprit: hardware, action: reset-gpu}
  119: {explanation: the GPU's firmware stopped answering, action: reset-gpu}
  120: {explanation: the GPU's firmware crashed, action: reset-gpu}
  143: {explanation: the GPU could not be initialised, culprit: hardware, action: reset-gpu}
  151: {explanation: the GPU could not change its encryption keys, action: reboot}
  154: {explanation: the driver changed its advice on how to recover the GPU, severity: info, symptom: true}
  156: {explanation: a compute unit was taken out of use, culprit: hardware, action: reset-gpu}
  157: {explanation: a bad compute unit has no spare, culprit: hardware, severity: error}
  158: {explanation: the GPU timed out for good, culprit: hardware, action: reset-gpu}
  169: {explanation: the GPU's security controller halted, culprit: hardware, action: reset-gpu}

  # Worth a record, and nothing more
  37: {explanation: the front end's firmware rejected a command}
  38: {explanation: the front end's firmware tripped its watchdog}
  44: {explanation: the graphics engine faulted while it switched contexts}
  66: {explanation: the firmware was refused access to a register}
  67: {explanation: the firmware failed one of its own checks}
  78: {explanation: "a virtual GPU did not start, usually since versions do not match"}
  93: {explanation: the GPU's InfoROM has been written more often than it should, culprit: hardware}
  106: &test {explanation: a test message of the management bus, severity: info}
  107: *test
  141: {explanation: an error on CUDA's fast path}
  152: {explanation: the deep learning accelerator used an invalid address}
  153: {explanation: the deep learning accelerator timed out}

# A switch's line says whether it is fatal, which the named rules sxid-fatal and sxid-nonfatal go by.
# These are the codes whose lines may not say.
sxids:
  10003: &switch {explanation: an NVSwitch got an interrupt that nothing handles, culprit: hardware, action: reboot}
  10004: {explanation: an NVSwitch is too hot and slows down, culprit: hardware}
  10005: {explanation: an NVSwitch has cooled down, culprit: hardware, severity: info}
  10006: {<<: *switch, explanation: an NVSwitch overheated and shut down}
  12020: {<<: *switch, explanation: an NVSwitch sent packets out of sequence}
  22003: {<<: *switch, explanation: an NVSwitch's link controller halted}
  22011: {<<: *switch, explanation: an NVSwitch's link controller failed}
  23001: &crossbar {<<: *switch, explanation: an NVSwitch's crossbar failed}
  23002: *crossbar
  23003: *crossbar
  23004: *crossbar
  23005: *crossbar
  23006: *crossbar
  23007: *crossbar
  23008: *crossbar
  23009: *crossbar
  23010: *crossbar
  23011: *crossbar
  23012: *crossbar
  23013: *crossbar
  23014: *crossbar
  23015: *crossbar
  23016: *crossbar
  23017: *crossbar
