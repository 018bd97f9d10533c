"""The GPU path: on a simulated device, on a stand-in driver, and on a card where there is one."""
