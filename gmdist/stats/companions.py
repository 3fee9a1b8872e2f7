"""The variables that stand beside an estimate. Each is named by a suffix: `variance_se` is `"variance" + SE`."""

SE = "_se"
RESOLVED = "_resolved"
RELIABLE = "_reliable"
EXACT = "_exact"
FIRST_ORDER = "_first_order"
INFINITE_WIDTH = "_infinite_width"
FLOOR = "_floor"
SAMPLES_NEEDED = "_samples_needed"
BANDWIDTH = "_bandwidth"

#: Each suffix, and the words that go before the estimate's own description.
COMPANIONS = {
    SE: "standard error of",
    RESOLVED: "whether clear of the noise:",
    RELIABLE: "whether the error bar can be trusted:",
    EXACT: "exact value of",
    FIRST_ORDER: "prediction, to first order in 1/width, of",
    INFINITE_WIDTH: "limit, as every hidden layer grows, of",
    FLOOR: "level that Gaussian samples exceed at most 0.3% of the time, of",
    SAMPLES_NEEDED: "about how many networks would resolve",
    BANDWIDTH: "bandwidth of",
}
#: The suffixes of the four variables that every estimate has, its own first.
OF_EVERY_ESTIMATE = ("", SE, RESOLVED, RELIABLE)

#: An estimate is resolved when it lies this many standard errors from zero.
RESOLVED_AT = 3.0
