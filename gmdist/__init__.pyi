from . import layers as layers
from .errors import GmdistError as GmdistError
from .inference.estimators.nngp import NNGPClassifier as NNGPClassifier
from .inference.estimators.nngp import NNGPRegressor as NNGPRegressor
from .inference.estimators.ntk import NTKClassifier as NTKClassifier
from .inference.estimators.ntk import NTKRegressor as NTKRegressor
from .inference.training import TrainedNetwork as TrainedNetwork
from .inference.training import train_network as train_network
from .io.datasets import LabelledData as LabelledData
from .io.datasets import load_dataset as load_dataset
from .network import Network as Network
from .sampling.api import sample as sample
from .sampling.modules.sampler import sample_module as sample_module
from .stats.mixture import GaussianMixture as GaussianMixture
from .stats.mixture import JointGaussianMixture as JointGaussianMixture
from .stats.mmd import MMDResult as MMDResult
from .stats.mmd import mmd_to_gaussian as mmd_to_gaussian
from .stats.rates import fit_rate as fit_rate
from .stats.rates import width_needed as width_needed
from .stats.two_sample import mmd as mmd
from .summary.api import limit_mixture as limit_mixture
from .summary.api import summarize as summarize
from .sweep.api import run as run
from .sweep.paired import paired_difference as paired_difference
from .theory.kernels.api import nngp_kernel as nngp_kernel
from .theory.kernels.api import ntk_kernel as ntk_kernel

__version__: str
