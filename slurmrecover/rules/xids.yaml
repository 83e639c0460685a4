# What each NVIDIA Xid means. A code that is not listed is recorded and never acted on.
# Remedies follow NVIDIA's catalogue of immediate actions; the culprits are model-labelled.
#   remedy:  none | restart-app | reset-gpu | reboot | replace
#   culprit: user | hardware | either
#   taints:  results on this GPU may be silently wrong, so snapshots from then on are withheld
#   memory:  the repair is not complete while a row or page awaits it

# Applications
11: {explanation: an application sent a malformed command stream, remedy: restart-app, culprit: user}
13: {explanation: a CUDA kernel raised an exception, remedy: restart-app, culprit: user}
25: {explanation: an application sent an illegal command, remedy: restart-app, culprit: user}
31: {explanation: an application used an invalid GPU address, remedy: restart-app, culprit: user}
43: {explanation: the GPU stopped an application after its error, culprit: user}
45: {explanation: the driver cleaned up after an earlier error or a killed process}
69: {explanation: an application misused the graphics engine, remedy: restart-app, culprit: user}

# Memory
48: {explanation: an uncorrectable memory error, remedy: reset-gpu, culprit: hardware, memory: true}
63: {explanation: a bad memory row or page is marked for repair at the next reset, culprit: hardware, memory: true}
64: {explanation: a bad memory row or page could not be marked for repair, remedy: reset-gpu, culprit: hardware, memory: true}
92: {explanation: a high rate of corrected memory errors, culprit: hardware}
94: {explanation: a memory error that was contained to one application, remedy: restart-app, culprit: hardware, memory: true}
95: {explanation: a memory error that was not contained, remedy: reset-gpu, culprit: hardware, memory: true, taints: true}
140: {explanation: a memory error that the driver could not handle, remedy: reset-gpu, culprit: hardware, memory: true, taints: true}
171: {explanation: the uncorrectable error was in DRAM, culprit: hardware}
172: {explanation: the uncorrectable error was in SRAM, culprit: hardware}

# The device and its firmware
46: {explanation: the GPU stopped making progress, remedy: reset-gpu}
54: {explanation: the GPU has no auxiliary power, remedy: replace, culprit: hardware}
62: {explanation: the GPU's power controller halted, remedy: reset-gpu, culprit: hardware}
79: {explanation: the GPU fell off the PCIe bus, remedy: reboot, culprit: hardware, taints: true}
109: {explanation: the GPU could not switch between contexts, remedy: reset-gpu}
110: {explanation: the GPU reported a security fault, remedy: reset-gpu, culprit: hardware}
119: {explanation: the GPU's firmware stopped answering, remedy: reset-gpu}
120: {explanation: the GPU's firmware crashed, remedy: reset-gpu}
143: {explanation: the GPU could not be initialised, remedy: reset-gpu, culprit: hardware}
154: {explanation: the driver changed its advice on how to recover the GPU}
156: {explanation: a compute unit was taken out of use, remedy: reset-gpu, culprit: hardware}
158: {explanation: the GPU timed out for good, remedy: reset-gpu, culprit: hardware}
