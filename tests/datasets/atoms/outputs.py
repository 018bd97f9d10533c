"""Small outputs of VASP, LAMMPS and Quantum ESPRESSO, in the layouts that those programs write.

Each step has three atoms, O, H and H. Its values follow from its number.
"""

import numpy as np

CELL = np.array([[4.0, 0, 0], [1, 5, 0], [-0.5, 0.25, 6]])
FLAGS = ["F F F", "T F T", "T T T"]
FIXED = [True, False, False]


def positions(step):
    return np.arange(9).reshape(3, 3) / 4 + step / 8


def forces(step):
    return np.arange(1, 10).reshape(3, 3) / 8 - step


def stress(step):
    return np.array([[1.0, 4, 6], [4, 2, 5], [6, 5, 3]]) + step


def rows(values, before="", after=""):
    return "".join(f"{before}{' '.join(f'{x:12.8f}' for x in row)}{after}\n" for row in values)


def outcar(steps=2, species=("O", "H_h")):
    """The free energy is -10 less the step, and that at zero smearing 0.5 more."""
    text = " vasp.6.3.0 20Jan22 complex\n executed on LinuxIFC date 2024.01.14\n"
    text += "".join(f" POTCAR:    PAW_PBE {name} 08Apr2002\n" for name in species) * 2
    text += "   ions per type =               1   2\n"
    for step in range(steps):
        kilobars = " ".join(f"{x:11.5f}" for x in stress(step).ravel()[[0, 4, 8, 1, 5, 2]])
        text += f"""
--------------- Iteration {step + 1:6}(   1)  ---------------
 spin component 1
  in kB {kilobars}
      direct lattice vectors                 reciprocal lattice vectors
{rows(np.hstack([CELL, np.linalg.inv(CELL).T]))}
 POSITION                                       TOTAL-FORCE (eV/Angst)
 -----------------------------------------------------------------------------------
{rows(np.hstack([positions(step), forces(step)]))}
  FREE ENERGIE OF THE ION-ELECTRON SYSTEM (eV)
  ---------------------------------------------------
  free  energy   TOTEN  = {-10 - step:18.8f} eV

  energy  without entropy= {-9 - step:16.8f}  energy(sigma->0) = {-9.5 - step:16.8f}
"""
    return text + "\n General timing and accounting informations for this job:\n"


def poscar(flags=FLAGS):
    atoms = "".join(f"0 0 0.{n} {row}\n" for n, row in enumerate(flags))
    return f"water\n1.0\n{rows(CELL)}O H\n1 {len(flags) - 1}\nSelective dynamics\nDirect\n{atoms}"


def vasprun(steps=2):
    """The same steps as in `outcar`, with the flags of `poscar`."""

    def array(name, values):
        return f'<varray name="{name}">\n{rows(values, "<v>", "</v>")}</varray>\n'

    def structure(step):
        scaled = array("positions", positions(step) @ np.linalg.inv(CELL))
        return f"<crystal>{array('basis', CELL)}</crystal>{scaled}"

    def energy(free, at_zero):
        values = f'<i name="e_fr_energy">{free}</i><i name="e_0_energy">{at_zero}</i>'
        return f"<energy>{values}</energy>\n"

    atoms = "".join(f"<rc><c>{symbol} </c><c>1</c></rc>" for symbol in "OHH")
    flags = "".join(f'<v type="logical">{row}</v>' for row in FLAGS)
    text = f"""<?xml version="1.0" encoding="ISO-8859-1"?>
<modeling>
<parameters><separator name="ionic"><i name="PSTRESS">0.0</i></separator></parameters>
<atominfo><array name="atoms"><set>{atoms}</set></array></atominfo>
<structure name="initialpos">{structure(0)}<varray name="selective">{flags}</varray></structure>
"""
    for step in range(steps):
        text += f"""<calculation>
<scstep>{energy(-10 - step, -9.5 - step)}</scstep>
<structure>{structure(step)}</structure>
{array("forces", forces(step))}{array("stress", stress(step))}{energy(-10 - step, 0)}</calculation>
"""
    return text + "</modeling>\n"


def dump(steps=2, units=None, **columns):
    """The atoms are written last to first, with these further columns of words."""
    text = f"ITEM: UNITS\n{units}\n" if units else ""
    columns = {"id": "1 2 3", "type": "1 2 2"} | columns
    for step in range(steps):
        words = zip(*(column.split() for column in columns.values()), strict=True)
        values = rows(np.hstack([positions(step), forces(step)])).splitlines()
        atoms = [f"{' '.join(own)} {row}\n" for own, row in zip(words, values, strict=True)]
        text += f"""ITEM: TIMESTEP
{10 * step}
ITEM: NUMBER OF ATOMS
3
ITEM: BOX BOUNDS xy xz yz pp pp ff
-0.5 5 1
0 5.25 -0.5
0 6 0.25
ITEM: ATOMS {" ".join(columns)} x y z fx fy fz
{"".join(atoms[::-1])}"""
    return text


def espresso(steps=2, hybrid=False):
    """A variable-cell run in bohr and Ry, whose cell grows by a tenth of itself in each step."""
    axes = (f"a({n}) = ( {rows([row / 4])[:-1]} )\n" for n, row in enumerate(CELL, 1))
    sites = (
        f" {n} {label} tau( {n}) = ( {rows([row / 4])[:-1]} )\n"
        for n, label, row in zip((1, 2, 3), ("O", "H1", "H2"), positions(0), strict=True)
    )
    text = f"""
     Program PWSCF v.7.5 starts on 14Jan2024 at  7:48:12
     number of atoms/cell      =            3
{"     EXX-fraction              =        0.25" * hybrid}
     celldm(1)=   4.000000  celldm(2)=   0.000000
     crystal axes: (cart. coord. in units of alat)
{"".join(axes)}
     site n.     atom                  positions (alat units)
{"".join(sites)}"""
    for step in range(steps):
        text += "\n     Self-consistent Calculation\n"
        for moment in 9, step:  # Those of an early iteration, and the converged ones.
            text += "     Magnetic moment per site:\n"
            text += f"     atom: 1 charge: 1.0 magn: {moment:.4f} constr: 0.0000\n" * 3
        text += "     End of self-consistent calculation\n"
        text += "!    total energy              =      -1.00000000 Ry\n" * hybrid
        text += f"""{"!!" if hybrid else "! "}   total energy              = {-10 - step:16.8f} Ry

     Forces acting on atoms (cartesian axes, Ry/au):

{rows(forces(step), "     atom    1 type  1   force = ")}
          total   stress  (Ry/bohr**3)                   (kbar)     P=  384.59
{rows(np.hstack([stress(step), stress(step)]))}
CELL_PARAMETERS (bohr)
{rows(CELL * (1.1 + step / 10))}
ATOMIC_POSITIONS (bohr)
"""
        flags = " 0 0 0", " 1 0 1", ""
        for label, row, own in zip(("O ", "H1 ", "H2 "), positions(step + 1), flags, strict=True):
            text += rows([row], label, own)
    return text + "\n   JOB DONE.\n"
